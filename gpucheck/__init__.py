"""From a hostfile to a launch proven to work, or to the host, the cause and the fix.

The public interface is the command line, its exit codes and its JSON. Every module is private.
"""

__version__ = "0.1.0"
