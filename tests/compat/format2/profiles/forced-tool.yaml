description: tool_choice names one tool while the prompt asks for the other. Gives the rate of empty or wrong calls.

load: {requests: 200, concurrency: 8}

workloads:
  - kind: custom
    name: weather-forced
    weight: 3
    stream: 25%
    body:
      messages: [{role: user, content: "What time is it in Nairobi right now?"}]
      max_tokens: 1024
      tool_choice: {type: function, function: {name: get_weather}}
      tools:
        - type: function
          function:
            name: get_weather
            description: The current weather in a city.
            parameters: &city
              type: object
              properties: {city: {type: string}}
              required: [city]
        - type: function
          function: {name: get_time, description: The current time in a city., parameters: *city}
  - kind: tools                               # the same with strict schemas and a known answer
    name: known-answer
    tool_choice: [named]
    depth: 1
    second_turn: 0

chaos: {cancel: 0}
