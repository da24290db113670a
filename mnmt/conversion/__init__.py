"""Models to and from transformers, whose families `descriptions.py` lists, and to CTranslate2."""
