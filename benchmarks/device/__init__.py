"""One command that tests and times jops on the default device, beside the H100 model."""
