"""The HTML report: its sections, templates and plots."""
