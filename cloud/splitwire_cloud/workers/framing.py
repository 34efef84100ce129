"""Messages on the socket between the server and a worker."""

import pickle
import struct

# The call's number, and the size of the pickle.
HEADER = struct.Struct("<QQ")
# In place of a call's number.
LOG = 0


def framed(number: int, value: object) -> bytes:
    content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(number, len(content)) + content
