"""The one path that every command takes, with a file for each stage."""
