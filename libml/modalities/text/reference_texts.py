"""Model-written texts on unrelated topics. Their mean estimates an encoder's embedding offset."""

REFERENCE_TEXTS = """The bridge will be closed for repairs until spring.
Add the flour slowly and stir until the dough is smooth.
who won the election
Patients were given a low dose twice a day.
Thanks, see you on Friday!
The function returns null if the list is empty.
Shares fell sharply after the company warned of lower profits.
How long do elephants live?
She closed the door and walked out into the rain.
The tenant shall give one month's notice in writing.
my order still hasn't arrived
The team scored twice in the last ten minutes.
Light bends when it passes from air into water.
What a waste of an evening.
The temple was built in the ninth century, and burned down twice.
Please find the invoice attached.
Tomatoes need full sun and regular watering.
Can I bring my dog on the train?
The album mixes jazz with folk songs from the north.
I feel much better today
Tighten the bolts before you start the engine.
Students must register by the end of the month.
The rooms were clean and the staff were friendly.
A storm is expected to reach the coast tonight.
lol no way
Every prime greater than two is odd.
The minister denied the report.
blue cotton shirt, size medium
We are hiring a night nurse for our clinic.
Forgiveness is at the heart of the story.""".splitlines()
