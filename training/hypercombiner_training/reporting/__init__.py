"""Model cards, Markdown tables and TensorBoard previews."""
