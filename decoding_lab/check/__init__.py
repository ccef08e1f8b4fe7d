"""Is every mode right on this model and hardware, and how fast is it?"""
