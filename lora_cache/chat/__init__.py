"""Tools and thinking in chats: what the template is given, what the model may write, and how that is read."""
