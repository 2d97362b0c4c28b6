"""How likely a model finds a given text: by token, by word and in all."""
