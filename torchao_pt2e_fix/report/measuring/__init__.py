"""From a prepared model and batches to records. Nothing here changes the model."""
