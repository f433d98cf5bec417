"""Where fuselet meets other libraries."""
