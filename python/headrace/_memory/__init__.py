"""Arrays, element types, and views of other libraries' memory."""
