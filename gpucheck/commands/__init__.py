"""A file for each command: which stages it runs, and which job. The CLI and the API call these."""
