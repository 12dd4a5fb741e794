"""The tabs, with their forms, view models, templates and static files."""
