"""Views of a record: terminal, JSON, Markdown, JUnit and HTML."""
