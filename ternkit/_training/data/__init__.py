"""Training data: texts, chats and tables, and the batches that are cut from them."""
