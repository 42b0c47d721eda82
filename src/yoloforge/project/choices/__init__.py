"""The settings that `init` chooses for a dataset and the hardware."""
