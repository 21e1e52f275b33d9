"""Arrays that need not fit in memory."""
