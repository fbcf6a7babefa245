def check_short(request, reply):
    return None if len(reply.text) < 20 else "the reply is too long"
