"""Groups a batch's ids into the requests that a rank sends to the owners of their rows."""
