"""From a prompt to text: sampling, grammars, chat, and the engine that batches many sequences."""
