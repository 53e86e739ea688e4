"""The error that ends in exit code 2."""


class InputError(Exception):
    """Bad usage or input; the message says where, and how to repair it. Each argument is a line."""

    def __str__(self) -> str:
        return "\n  ".join(self.args)
