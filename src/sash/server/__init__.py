"""The OpenAI protocol, over a backend that it is handed."""
