description: Plain streams beside a JSON request or a tool call, killed in turn. It crashed vLLM's grammar bitmask.

scripts:
  - name: three-kills
    steps:
      - name: A
        start: 0s
        leave: 5s
        body: &plain
          messages: [{role: system, content: You are a helpful assistant.}]
          stream: true
          max_tokens: 1536
          ignore_eos: true
          temperature: 0.6
          top_p: 1
          top_k: -1
      - name: B
        start: 1s
        leave: 8s
        body:
          messages:
            - {role: system, content: You keep records. Answer with one JSON object and nothing else.}
            - role: user
              content: 清晨的港口还笼罩在薄雾里，渔船一条接一条地靠岸。老周把缆绳系好，开始清点昨夜的收获：三筐带鱼，两筐小黄鱼，还有半筐不成样子的杂虾。收购站的人来得比平时晚，说是城里的路在修，卡车绕了很远。大家一边等，一边议论今年的水温和油价。有人说再这样下去就把船卖了，到镇上开一家小饭馆；也有人说海上的日子虽然苦，却比岸上自在。中午以后风向变了，气象台发出大风警报，所有的船都不许出海。老周回到家里，发现女儿寄来的包裹已经放在门口，里面是一件新的雨衣和一封长信。信上说她在北方的学校一切都好，只是冬天太干，常常想起家里的鱼汤。她问父亲能不能在春节以前把屋顶修好，又说自己攒了一点钱，可以先寄回来。老周把信读了两遍，没有说话，只把雨衣挂在门后。傍晚雨下起来了，灯塔准时亮起。邻居送来一盘刚蒸好的馒头，顺便借走了梯子。老周坐在窗前补网，收音机里正在播一出旧戏。他想，等风停了，先去镇上买瓦，再给女儿回一封信，告诉她钱不必寄，家里什么都不缺，鱼汤会一直给她留着。
            - role: user
              content: 请根据上面的文字整理一份记录，写明出现的人物、他们各自做了什么、事情发生的先后顺序，以及文中提到的天气变化。每一项都要简短准确，不要添加原文没有的内容。如果某一项在原文里找不到，就写明没有提到。最后用一句话概括老周这一天的心情，并说明你是从哪些细节看出来的。整份记录只用一个对象表示，不要在前后写任何解释。
          response_format: {type: json_object}
          max_tokens: 2048
          ignore_eos: true
          temperature: 0.3
          top_p: 0.8
          top_k: 20
      - {name: C, start: 2s, leave: 11s, body: *plain}

  - name: tool-beside-chats
    repeat: 2
    steps:
      - name: chat-1
        leave: {event: end, of: files}
        body: &chat
          messages: [{role: user, content: Write a very long story about a night train.}]
          stream: true
          max_tokens: 1536
          ignore_eos: true
      - {name: chat-2, leave: {event: end, of: files}, body: *chat}
      - {name: chat-3, leave: {event: end, of: files}, body: *chat}
      - name: files
        start: {event: token, of: chat-1, count: 5}
        leave: {event: token, count: 1000}    # the request has no max_tokens
        body:
          stream: true
          messages:
            - {role: system, content: ""}
            - {role: user, content: 请用 write-files 工具建一个小型图书馆网站，大约二十个文件，每个文件都要有完整的内容。}
          tools:
            - type: function
              function:
                name: write-files
                strict: false
                description: "Write a batch of files into the project in one call. Each entry names a path relative to the project's root and gives the whole content of that file. Folders that do not exist are made on the way. A file that exists is replaced, so read it first if any of it must be kept. Paths use forward slashes and may not leave the project. Content is stored as UTF-8, exactly as given, with no newline added. Give every file that the task needs in a single call, because the files are checked together and a missing import fails them all. Keep each file to one subject, and name it after that subject. Put tests beside the code that they test. Do not write generated files, lock files, binaries or secrets. If one entry cannot be written, none is, and the result names the entry and the reason. The order of the entries does not matter. When the user asks for a number of files, write that many, each with real content rather than a placeholder. Prefer short files to long ones, and plain names to clever ones. Configuration goes in the root, documents in a folder of their own, and scripts in another. Comments follow the language of the user's request, while names in code stay in English. After the call, tell the user in a sentence what was written and what they should run next. Never call this tool with an empty list, and never use it to delete a file: another tool does that. Large data belongs outside the project, with a note that says where to find it."
                parameters:
                  type: object
                  properties:
                    files:
                      type: array
                      items:
                        type: object
                        properties: {path: {type: string}, content: {type: string}}
                        required: [path, content]
                  required: [files]
