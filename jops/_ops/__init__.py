"""The op families. Each has its public functions, its ops and their faster implementations."""
