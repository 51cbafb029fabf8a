"""Where the rows of one part live: fixed or pooled, over any memory."""
