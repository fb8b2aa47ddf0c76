"""routes.yaml: its models, how it is read, and how a change is noticed."""
