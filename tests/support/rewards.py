"""For tests and benchmarks of reward models."""

from itertools import islice

# About 400 tokens in the vocabulary of a real model.
ANSWER = """Repotting a houseplant takes about twenty minutes. Spring is the best time, since the \
roots are growing and will soon fill the new soil. You will need a slightly larger pot, fresh \
compost and an old newspaper. Here is what to do:

1. Water the plant the day before. Damp roots slide out more easily and break less often.
2. Choose a pot about 2.5 cm wider than the old one. A much larger pot holds too much water, and \
the roots may rot.
3. Tip the plant on its side and ease it out. If it sticks, run a blunt knife around the edge.
4. Look at the roots. Healthy ones are pale and firm, so trim any that are dark or soft.
5. Put a layer of compost in the new pot. Set the plant on it, at the depth that it had before.
6. Fill the gaps and press the compost down gently. Leave some room below the rim for watering.
7. Water well and let the pot drain. Empty the saucer after half an hour.

Keep the plant out of direct sun for a week or so. It may droop a little at first, which is \
normal. Do not feed it for six weeks, because fresh compost already holds all that it needs. \
If the lower leaves turn yellow, you are probably watering too often. Push a finger into the soil \
and wait until the top feels dry.

Some plants, such as orchids and cacti, need a special mix. A garden centre can tell you which one \
suits yours. Very large plants are hard to lift, so you can replace only the top layer of soil \
instead. Most houseplants will be happy in the same pot for two or three years. You will know that \
it is time again when roots show through the drainage holes."""


def scores(scorer, responses, question=""):
    """What a guard would answer, with every window in one batch."""
    windows = [scorer.windows(response, question) for response in responses]
    found = iter(scorer.score([window for each in windows for window in each]))
    return [min(islice(found, len(each))) for each in windows]
