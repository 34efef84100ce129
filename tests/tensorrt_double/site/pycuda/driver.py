import sys

from tests.tensorrt_double import modules_of_this_process

sys.modules[__name__] = modules_of_this_process()[__name__]
