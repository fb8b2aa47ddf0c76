// `node sdk.cjs CASE GATEWAY_URL ENGINE_URL [ENGINE_PID]` runs one case, and exits with 1 if it fails.
// Answers are greedy, so the same engine asked directly says what they must be.
const assert = require("node:assert/strict");
const { OpenAI } = require("openai");

const [name, gatewayUrl, engineUrl, enginePid] = process.argv.slice(2);
const connect = (url) => new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused", maxRetries: 0, timeout: 120_000 });
const gateway = connect(gatewayUrl);
const engine = connect(engineUrl);

const STORY = "Tell me a long story about a dragon.";
const chat = (tokens) => ({
  model: "chat",
  messages: [{ role: "user", content: STORY }],
  temperature: 0,
  max_tokens: tokens,
});
const USAGE = { stream_options: { include_usage: true } };
const RESPONSE = { model: "chat", input: STORY, temperature: 0, max_output_tokens: 8 };
const WEATHER = {
  ...chat(60),
  messages: [{ role: "user", content: "Weather in Paris?" }],
  tools: [
    {
      type: "function",
      function: {
        name: "weather",
        strict: true,
        parameters: {
          type: "object",
          properties: { city: { type: "string", enum: ["Paris", "Rome"] } },
          required: ["city"],
          additionalProperties: false,
        },
      },
    },
  ],
  // The model was not trained to call tools. The bias makes it begin a call, and the engine's grammar does the rest.
  tool_choice: "required",
  logit_bias: [["{", 12]],
};

async function assertIsTheEnginesAnswer(reply, tokens) {
  const direct = await engine.chat.completions.create(chat(tokens));
  assert.equal(reply.model, "chat");
  assert.equal(reply.choices[0].message.role, "assistant");
  assert.equal(reply.choices[0].message.content, direct.choices[0].message.content);
  assert.equal(reply.choices[0].finish_reason, "length");
  assert.equal(reply.usage.completion_tokens, tokens);
  assert.equal(reply.usage.prompt_tokens, direct.usage.prompt_tokens);
}

function killAtChunk(stream, number) {
  const ids = [];
  stream.on("chunk", (chunk) => ids.push(chunk.id) === number && process.kill(Number(enginePid), "SIGKILL"));
  return ids;
}

const cases = {
  async models() {
    assert.deepEqual((await gateway.models.list()).data.map((model) => model.id), ["chat"]);
    assert.equal((await gateway.models.retrieve("chat")).id, "chat");
  },

  async plain() {
    const reply = await gateway.chat.completions.create(chat(8));
    await assertIsTheEnginesAnswer(reply, 8);
    assert.ok(reply._request_id);
  },

  async streamed() {
    const choices = [];
    for await (const chunk of await gateway.chat.completions.create({ ...chat(8), stream: true })) {
      // Code that asks for no usage reads choices[0] without looking.
      choices.push(chunk.choices[0]);
    }
    const direct = await engine.chat.completions.create(chat(8));
    assert.equal(choices.map((choice) => choice.delta.content ?? "").join(""), direct.choices[0].message.content);
    assert.deepEqual(choices.map((choice) => choice.finish_reason).filter(Boolean), ["length"]);
  },

  // The helper throws if a role, a finish reason or any part of a tool call is missing.
  async helper() {
    const stream = gateway.chat.completions.stream({ ...chat(8), ...USAGE });
    await assertIsTheEnginesAnswer(await stream.finalChatCompletion(), 8);
  },

  async tools() {
    const whole = await gateway.chat.completions.parse(WEATHER);
    const streamed = await gateway.chat.completions.stream(WEATHER).finalChatCompletion();
    for (const { choices: [choice] } of [whole, streamed]) {
      assert.equal(choice.finish_reason, "tool_calls");
      const [call] = choice.message.tool_calls;
      assert.ok(call.id);
      assert.equal(call.function.name, "weather");
      assert.match(call.function.parsed_arguments.city, /^(Paris|Rome)$/);
    }
  },

  async responses() {
    const reply = await gateway.responses.create(RESPONSE);
    assert.equal(reply.model, "chat");
    assert.ok(reply.output_text);
    assert.equal(reply.output_text, (await engine.responses.create(RESPONSE)).output_text);
  },

  async responsesStreamed() {
    const events = [];
    for await (const event of await gateway.responses.create({ ...RESPONSE, stream: true })) events.push(event);
    const deltas = events.filter((event) => event.type === "response.output_text.delta");
    assert.equal(deltas.map((event) => event.delta).join(""), (await engine.responses.create(RESPONSE)).output_text);
    assert.match(events.at(-1).type, /^response\.(completed|incomplete)$/);
  },

  // llama.cpp alone fails this one: its events lack the indexes that the helper needs.
  async responsesHelper() {
    const reply = await gateway.responses.stream(RESPONSE).finalResponse();
    assert.equal(reply.output[0].content[0].text, (await engine.responses.create(RESPONSE)).output_text);
  },

  async errors() {
    const refused = (fields) => gateway.chat.completions.create({ ...chat(8), ...fields }).then(assert.fail, (e) => e);
    const unknown = await refused({ model: "chit" });
    assert.ok(unknown instanceof OpenAI.NotFoundError);
    assert.equal(unknown.code, "model_not_found");
    const long = await refused({ messages: [{ role: "user", content: "dragon ".repeat(5000) }], stream: true });
    assert.ok(long instanceof OpenAI.BadRequestError);
    assert.equal(long.code, "context_length_exceeded");
  },

  async continued() {
    const stream = gateway.chat.completions.stream({ ...chat(24), ...USAGE });
    const ids = killAtChunk(stream, 5);
    await assertIsTheEnginesAnswer(await stream.finalChatCompletion(), 24);
    assert.equal(new Set(ids).size, 1);
  },

  async cutShort() {
    const stream = gateway.chat.completions.stream(chat(200));
    killAtChunk(stream, 5);
    await assert.rejects(stream.finalChatCompletion(), { code: "lane_failed" });
  },
};

cases[name]().catch((error) => {
  console.error(error);
  process.exitCode = 1;
});
