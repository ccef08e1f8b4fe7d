"""transformers' own processors need no wrapper. Their parameters become their arguments."""

from functools import partial

from transformers import EtaLogitsWarper, NoRepeatNGramLogitsProcessor

PROCESSORS = {
    "no_repeat": partial(NoRepeatNGramLogitsProcessor, ngram_size=3),
    "eta": partial(EtaLogitsWarper, epsilon=0.002),
}
