"""What changed between two reports. `fail` means worse, `pass` better, and `skip` neither."""
