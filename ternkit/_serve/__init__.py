"""`ternkit serve`: OpenAI's API over one model. It needs the extra `serve`, so only that command imports it."""
