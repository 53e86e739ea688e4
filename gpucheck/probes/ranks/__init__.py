"""The ranks of a running job: finding them, and sampling each. Nothing here changes them."""
