"""From records to text, JSON, pictures and the page. Nothing here sees a model."""
