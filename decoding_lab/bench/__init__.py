"""Is this draft worth it for my model and my prompts?"""
