"""OpenAI's Responses API, as a layer over chat: its body in, its items and events out."""
