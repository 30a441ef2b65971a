"""The sections of the GPU run, and what they share."""
