"""The stated limits on a request. docs/api.md lists them."""

BODY_BYTES = 32 << 20
CHOICES = 128  # n
SEQUENCES = 2048  # prompts times choices
SEQUENCES_IN_FLIGHT = 16384  # running or queued, over all requests
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
TOKEN_LIST = 4096  # entries in logit_bias or stop_token_ids
TOOLS = 512
TOP_LOGPROBS = 20
LOGPROB_ENTRIES = 1 << 22  # in one response, alternatives included
HIDDEN_VALUES_AS_TEXT = 1 << 25  # in one response
HIDDEN_VALUES_AS_BYTES = 1 << 28
SALT_CHARACTERS = 1024
KEY_CHARACTERS = 256  # of a prompt_cache_key
METADATA = 16  # entries, in a request to /v1/responses
LISTED = 1000  # blocks or requests in a page
TREE_NODES = 500
MAP_CELLS = 4096
WATCHERS = 32  # event streams of one tenant
PINS = 256  # of one tenant
PIN_SECONDS = 7 * 24 * 3600
