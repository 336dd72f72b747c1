"""OpenAI's Responses API, without its state: each request carries the whole conversation."""
