"""Sentences for the language models: 16 each to calibrate, to tune and to score."""

REVIEWS = """
A warm and funny film that earns every one of its tears.
The plot collapses under the weight of its own twists.
I checked my watch four times before the first hour was over.
Her performance alone is worth the price of a ticket.
It looks gorgeous, but there is nothing behind the pictures.
One of the sharpest comedies of the year.
The dialogue is so wooden that you could build a shed from it.
A patient, tender portrait of a family coming apart.
Nobody involved seems to have read the script twice.
The soundtrack lifts even the slowest scenes.
It is neither scary nor clever, only loud.
I left the cinema grinning like a child.
The sequel repeats every mistake of the original.
A small story, told with enormous care.
The jokes land about as often as they miss.
Two hours of my life that I would like to have back.
The director finds beauty in the most ordinary streets.
A tired thriller with a villain you can spot in the first minute.
Every frame is packed with wit and invention.
The ending feels rushed and a little dishonest.
It moved me far more than I had expected.
The cast tries hard, but the material defeats them.
A lively adventure that children and parents can both enjoy.
The camera never stops shaking, and neither did my head.
Smart, brisk and surprisingly kind.
It mistakes gloom for depth at every turn.
The two leads have real chemistry from their first scene.
A documentary that says less than its own trailer.
You will be humming the songs for a week.
The effects look cheap and the story cheaper.
It takes a while to start, and then it flies.
There is not one honest moment in the whole thing.
A bold first feature from a voice worth following.
The romance is flat and the comedy flatter.
I have rarely seen grief shown with such grace.
It drags on long after it has made its point.
The animation is a delight from start to finish.
A muddled remake that nobody asked for.
Tense, lean and very well acted.
The characters are too dull to care about.
It treats its audience as adults, which is a relief.
Even the car chases manage to be boring.
A generous film, full of laughter and good food.
The narration explains what we can already see.
By the last scene I was close to cheering.
Clumsy editing ruins a promising idea.
A quiet triumph that deserves a wide audience.
It is hard to imagine who this was made for.
""".strip().splitlines()

# Each has at least 16 tokens.
