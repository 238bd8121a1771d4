"""Varied prompts for T5."""

HOUSE = "translate English to German: The house is wonderful."
GIVEN = [
    HOUSE,
    "summarize: The council met on Tuesday and, after four hours of debate, voted to close the old bridge to lorries.",
    "What is the boiling point of nitrogen?",
    "Answer yes or no: can a penguin fly?",
    "translate English to French: My grandmother keeps bees behind the barn.",
    "Review: the soup was cold, the waiter rude, and the bill wrong. Is this review positive or negative?",
    "12 + 7 * 3 =",
    "Hello",
    "Write a haiku about rain on a tin roof.",
    "Der Zug nach Hamburg fährt heute von Gleis 9.",
    "def area(r): return 3.14159 * r ** 2",
    "Premise: A man is slicing onions. Hypothesis: Someone is cooking. Does the premise entail the hypothesis?",
    "WARNING!!! DO NOT OPEN THE VALVE WHILE THE PUMP IS RUNNING",
    "In 1969, two astronauts spent about 21 hours on the Moon while a third orbited above them.",
    "Fix the grammar: me and him goes to school yesterday",
    "List three mammals that lay eggs, live in water, or glide.",
    "cola sentence: The books was on the table.",
    "She said, 'Not now,' and closed the door; nobody asked her again until the following spring, when the river rose.",
    "Q: Who wrote Middlemarch? A:",
    "Explain step by step why the sky looks blue at noon and red at dusk.",
]
OTHERS = [
    "translate English to Romanian: Please send the invoice before Friday.",
    "Is a tomato a fruit or a vegetable?",
    "summarize: Shares fell 4% after the company cut its forecast, blaming weak demand in Asia and a strong dollar.",
    "ok thanks bye",
    "If Tom has 5 apples and eats 2, how many are left? Think it through.",
]
