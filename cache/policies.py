"""The eviction policies' names, apart so that the command can list them without NumPy."""

from typing import Literal, get_args

Eviction = Literal["adaptive", "lru"]
POLICIES: tuple[Eviction, ...] = get_args(Eviction)  # the default comes first
