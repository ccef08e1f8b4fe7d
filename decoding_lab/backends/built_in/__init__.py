"""Our own engine as a back end."""
