"""What `eragate stdio` does."""
