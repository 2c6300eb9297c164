"""koja's command line under limits that the system enforces."""

import ctypes
import os
import resource

from koja.cli import main


def with_a_file_size_limit(arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
    return main(arguments)


def without_privileges(arguments):
    if os.geteuid() == 0:  # root is never denied, unless it gives up that capability
        header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, none) == 0
    return main(arguments)
