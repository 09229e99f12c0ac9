"""Physical scale: the inputs' pixel sizes, and the way to a model's own and back."""
