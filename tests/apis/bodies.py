"""Parts of a chat body, written by hand."""


def tool(name, parameters, *, strict):
    function = {"name": name, "description": name.replace("_", " ").capitalize(), "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named(name):
    return {"type": "function", "function": {"name": name}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
