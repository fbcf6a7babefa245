"""OpenAI's Responses API, as a layer over chat."""
