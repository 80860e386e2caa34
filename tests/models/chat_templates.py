"""Small chat templates, each with a habit of some published ones."""

PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
EACH = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"

# Only the last turn keeps its reasoning, and is given an empty one if it has none.
THINKS_LAST = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.role == 'assistant' and loop.last %}"
    "{% if '</think>' not in m.content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}"
    "<end>{% endfor %}" + PROMPT
)

# The chat ends in a token of its own, and other roles vanish.
CLOSES_CHAT = (
    "{% for m in messages if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt else eos_token }}"
)

# The prompt opens a reasoning that no turn keeps.
PROMPTS_TO_THINK = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{% endif %}"
)

# The system text goes into the last message, if that is a question. Roles must alternate.
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('alternate') }}{% endif %}"
    "{% if m.role == 'user' %}<user>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}<assistant>{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
)

# The last answer ends in another tag.
STOPS_LAST = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}"
    "{{ '<stop>' if loop.last and m.role == 'assistant' else '<end>' }}{% endfor %}" + PROMPT
)

ALWAYS_PROMPTS = EACH.replace("<end>", "{{ eos_token }}") + "<assistant>"

# What it writes depends on a text in a way that a mark disturbs.
COUNTS = EACH.replace("<end>", "{{ m.content | length }}") + PROMPT


def calling(arguments):
    """Writes tools and calls, with that expression for a call's arguments `a`."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ '' + m.content }}"
        "{% for c in m.tool_calls %}{% set a = c.function.arguments %}"
        "{{ c.function.name }}({{ " + arguments + " }}){% endfor %}<end>{% endfor %}" + PROMPT
    )
