from concurrent.futures import ThreadPoolExecutor

import psutil

from kvlens.app.structured.reply_grammar import as_grammar
from kvlens.app.structured.trial import BYTES, Trials


def test_one_process_is_kept_and_replaced_if_it_dies():
    def attempt(number):
        return trials.compiles_quickly(as_grammar(f'start: "{number}"', []), BYTES)

    def kept():
        return set(psutil.Process().children()) - others

    trials, others = Trials(), set(psutil.Process().children())
    assert attempt(0)
    (first,) = kept()
    assert attempt(1)
    assert kept() == {first}
    first.kill()
    first.wait()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(attempt, range(2, 8)))
    (last,) = kept()
    last.kill()
    last.wait()
