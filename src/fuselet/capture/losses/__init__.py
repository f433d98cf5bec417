"""A large product and the row-wise loss after it, run in chunks of rows so that no one holds the logits."""
