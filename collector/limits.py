"""The limits of the data model. They are part of the wire protocol, so they only ever grow."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

PART_BYTES = 16 * MIB  # where a sender cuts an episode by default; not a limit
MAX_RAW_BYTES = 512 * MIB  # the columns of one part, before compression
MAX_HEADER_BYTES = 8 * MIB
MAX_RECORD_BYTES = MAX_RAW_BYTES + MAX_HEADER_BYTES + MIB
MAX_STEPS = 1 << 24  # in one part; an episode may have any number of parts
MAX_BLOCK_PARTS = 1 << 16
MAX_BLOCK_PIECES = 1 << 22  # a block's parts, times its buffers
MAX_ROLLOUT_STEPS = 1 << 26  # T x N
MAX_FIELDS = 4096  # leaves, in `steps` and `final` together
MAX_NESTING = 16  # of dicts and tuples
MAX_JSON_NESTING = 64  # of one value in a JSON field
MAX_DIMENSIONS = 16  # of one step's array
MAX_NAME_CHARS = 1024  # an id, actor id, group id, task id or field name
MAX_METADATA_BYTES = MIB
MAX_METADATA_NESTING = 32
MAX_INTEGER = (1 << 63) - 1
