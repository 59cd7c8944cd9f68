package tensor

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"depickle/internal/diag"
)

// A Pool is one worker's connection to the others that run the same job. It is for the page, whose workers
// have one thread each and no memory in common.
//
// A lazy tensor cannot be sent. So every worker opens the same files and calls the same job, and they meet
// wherever that calls [Share], [AllGather], [Broadcast] or [Collect]. Only the leader's outcome counts: it hands
// out the work, and the others are its helpers. A nil pool is a leader without any.
type Pool struct {
	rank  int
	peers []Peer // by rank
	step  int    // how many of those calls this worker has made

	worked []bool  // whether a helper has been given a task
	left   []error // why a peer is gone
}

// A Peer is another worker. Messages arrive in order, and sending never waits.
type Peer = struct {
	Send  func(message []byte)
	Inbox <-chan []byte
}

// NewPool returns the pool of the worker with this rank, whose own place among the peers is empty. The leader's rank is 0.
func NewPool(rank int, peers []Peer) *Pool {
	return &Pool{rank: rank, peers: peers, worked: make([]bool, len(peers)), left: make([]error, len(peers))}
}

// Rank returns this worker's place in the pool.
func (p *Pool) Rank() int {
	if p == nil {
		return 0
	}
	return p.rank
}

// Size returns the number of workers.
func (p *Pool) Size() int {
	if p == nil {
		return 1
	}
	return len(p.peers)
}

// Leads reports whether this worker is the leader.
func (p *Pool) Leads() bool { return p.Rank() == 0 }

// Leave ends this worker's part in the job. Whoever still waits for it fails with err, which may be nil.
func (p *Pool) Leave(err error) {
	if p != nil {
		cause := diag.Of(cmp.Or(err, errOutOfStep))
		p.sendToAll(message{Left: &cause})
	}
}

var errOutOfStep = diag.Errorf("workers-disagree", "Check that no file is still being written, and try again. If it recurs, report it.",
	"the page's workers did not make the same job of these files")

type message struct {
	Step int
	// Key stands for the work of that step, which two workers share only if they agree on it.
	Key uint32 `json:",omitzero"`

	Progress int64            `json:",omitzero"` // bytes that a helper has done since its last message
	Asks     bool             `json:",omitzero"` // for tasks, with the results of its last ones
	Tasks    span             `json:",omitzero"` // that the leader gives
	Left     *diag.Diagnostic `json:",omitzero"`

	data []byte
}

// A span is the tasks from First up to End.
type span struct{ First, End int }

func (s span) isEmpty() bool { return s.First == s.End }

func (p *Pool) send(to int, m message) {
	m.Step = p.step
	header, _ := json.Marshal(m) // It is numbers and text.
	p.peers[to].Send(slices.Concat(header, []byte("\n"), m.data))
}

func (p *Pool) sendToAll(m message) {
	for to := range p.peers {
		if to != p.rank {
			p.send(to, m)
		}
	}
}

// receive returns a peer's next message of this step. A helper that started late sends some of earlier ones.
func (p *Pool) receive(ctx context.Context, from int, key uint32) (message, error) {
	for p.left[from] == nil {
		var m message
		select {
		case <-ctx.Done():
			return m, ctx.Err()
		case raw := <-p.peers[from].Inbox:
			header, data, _ := bytes.Cut(raw, []byte("\n"))
			if err := json.Unmarshal(header, &m); err != nil {
				return m, err
			}
			m.data = data
		}
		switch {
		case m.Left != nil && m.Left.Code == "":
			p.left[from] = errors.New(m.Left.Message)
		case m.Left != nil:
			p.left[from] = m.Left
		case m.Step == p.step && m.Key == key:
			return m, nil
		case m.Step >= p.step:
			p.left[from] = errOutOfStep
		}
	}
	return message{}, p.left[from]
}

// Share is [Each] over all workers of a pool, and returns to each of them what do returned for every tensor.
// That travels as JSON. The leader starts at once, and waits for no helper that has taken no task.
func Share[T any](ctx context.Context, p *Pool, tensors []*Tensor, do func(ctx context.Context, i int) (T, error)) ([]T, error) {
	s := &sharing[T]{Pool: p, tensors: tensors, do: do, results: make([]T, len(tensors))}
	if p.Size() == 1 {
		return s.results, s.run(ctx, span{0, len(tensors)})
	}
	p.step++
	for _, t := range tensors {
		s.key = crc32.Update(s.key, crc32.IEEETable, binary.AppendVarint([]byte(t.dtype), t.Size()))
		s.remaining += t.Size()
	}
	if p.Leads() {
		return s.results, s.lead(ctx)
	}
	return s.results, s.help(ctx)
}

type sharing[T any] struct {
	*Pool
	key     uint32
	tensors []*Tensor
	do      func(ctx context.Context, i int) (T, error)
	results []T

	mu        sync.Mutex
	next      int
	remaining int64 // bytes, from next on
}

func (s *sharing[T]) run(ctx context.Context, tasks span) error {
	return Each(ctx, s.tensors[tasks.First:tasks.End], func(ctx context.Context, i int) (err error) {
		s.results[tasks.First+i], err = s.do(ctx, tasks.First+i)
		return err
	})
}

// take returns the next tasks. Neighbours stay together, which keeps the browser reading ahead,
// and they get fewer towards the end, so that all workers finish at once.
func (s *sharing[T]) take() span {
	s.mu.Lock()
	defer s.mu.Unlock()
	tasks := span{s.next, s.next}
	for rest := s.remaining - s.remaining/int64(2*s.Size()); s.next < len(s.tensors); s.next++ {
		size := s.tensors[s.next].Size()
		if s.next > tasks.First && s.remaining-size < rest {
			break
		}
		s.remaining -= size
	}
	tasks.End = s.next
	return tasks
}

func (s *sharing[T]) lead(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	whileTasksRemain, allTaken := context.WithCancel(ctx)
	first := s.take()
	group.Go(func() error {
		defer allTaken()
		for tasks := first; !tasks.isEmpty(); tasks = s.take() {
			if err := s.run(ctx, tasks); err != nil {
				return err
			}
		}
		return nil
	})
	for helper := 1; helper < s.Size(); helper++ {
		group.Go(func() error { return s.serve(ctx, whileTasksRemain, helper) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	data, err := json.Marshal(s.results)
	if err == nil {
		s.sendToAll(message{Key: s.key, data: data})
	}
	return err
}

// serve gives one helper tasks for as long as there are any, and takes in its results.
func (s *sharing[T]) serve(ctx, whileTasksRemain context.Context, helper int) error {
	if _, err := s.receive(whileTasksRemain, helper, s.key); err != nil {
		if s.worked[helper] {
			return s.left[helper]
		}
		return nil // The others do its share.
	}
	for tasks := s.take(); !tasks.isEmpty(); tasks = s.take() {
		s.worked[helper] = true
		s.send(helper, message{Key: s.key, Tasks: tasks})
		var m message
		for !m.Asks {
			var err error
			if m, err = s.receive(ctx, helper, s.key); err != nil {
				return err
			}
			AddProgress(ctx, m.Progress)
		}
		if err := s.store(m.data, tasks); err != nil {
			return err
		}
	}
	return nil
}

func (s *sharing[T]) store(data []byte, tasks span) error {
	var results []T
	if err := json.Unmarshal(data, &results); err != nil {
		return err
	}
	if copy(s.results[tasks.First:tasks.End], results) != tasks.End-tasks.First {
		return errOutOfStep
	}
	return nil
}

func (s *sharing[T]) help(ctx context.Context) error {
	const reportEvery = 16 << 20
	var done, reported int64
	ctx = WithProgress(ctx, func(progress Progress) {
		if done = progress.Done; done-reported >= reportEvery {
			s.send(0, message{Key: s.key, Progress: done - reported})
			reported = done
		}
	})
	StartStage(ctx, "", 1<<62)
	for data := []byte(nil); ; {
		s.send(0, message{Key: s.key, Progress: done - reported, Asks: true, data: data})
		reported = done
		m, err := s.receive(ctx, 0, s.key)
		if err != nil {
			return err
		}
		if m.Tasks.isEmpty() {
			return s.store(m.data, span{0, len(s.tensors)})
		}
		if err := s.run(ctx, m.Tasks); err != nil {
			return err
		}
		if data, err = json.Marshal(s.results[m.Tasks.First:m.Tasks.End]); err != nil {
			return err
		}
	}
}

// Collect returns to the leader the values of the helpers that have done a task. A helper gets none, and does not wait.
func Collect[T any](ctx context.Context, p *Pool, own T) (others []T, err error) {
	if p.Size() == 1 {
		return nil, nil
	}
	if p.step++; !p.Leads() {
		data, err := json.Marshal(own)
		if err == nil {
			p.send(0, message{data: data})
		}
		return nil, err
	}
	for helper, worked := range p.worked {
		if !worked {
			continue
		}
		m, err := p.receive(ctx, helper, 0)
		if err != nil {
			return nil, err
		}
		others = append(others, *new(T))
		if err := json.Unmarshal(m.data, &others[len(others)-1]); err != nil {
			return nil, err
		}
	}
	return others, nil
}

// Broadcast returns the leader's value to every worker.
func Broadcast[T any](ctx context.Context, p *Pool, value T) (T, error) {
	if p.Size() == 1 {
		return value, nil
	}
	if p.step++; p.Leads() {
		data, err := json.Marshal(value)
		if err == nil {
			p.sendToAll(message{data: data})
		}
		return value, err
	}
	var received T
	m, err := p.receive(ctx, 0, 0)
	if err == nil {
		err = json.Unmarshal(m.data, &received)
	}
	return received, err
}

// AllGather waits for all workers, and fills in the parts of the others. There is one for each rank, of the same size in every worker.
func AllGather(ctx context.Context, p *Pool, parts [][]byte) error {
	if p.Size() == 1 {
		return nil
	}
	p.step++
	p.sendToAll(message{data: parts[p.rank]})
	for from, part := range parts {
		if from == p.rank {
			continue
		}
		m, err := p.receive(ctx, from, 0)
		if err != nil {
			return err
		}
		if len(m.data) != len(part) {
			return errOutOfStep
		}
		copy(part, m.data)
	}
	return nil
}

// A Hasher is a [Storage] that works out its CRC-32 from whatever is read of it, in any order.
type Hasher interface {
	Hashed() Hashed
	SetHashed(Hashed)
}

// Hashed says how far a [Hasher] has come.
type Hashed struct {
	Edges []int64 // where the stretches that it has seen start and end, in order
	Sum   uint32  // what those contribute to the CRC-32
}

// plus joins what two workers have seen. A CRC is linear, so what both have seen cancels out, and has to be read again.
func (h Hashed) plus(other Hashed) Hashed {
	joined := Hashed{Sum: h.Sum ^ other.Sum}
	for _, edge := range slices.Sorted(slices.Values(slices.Concat(h.Edges, other.Edges))) {
		if last := len(joined.Edges) - 1; last >= 0 && joined.Edges[last] == edge {
			joined.Edges = joined.Edges[:last]
		} else {
			joined.Edges = append(joined.Edges, edge)
		}
	}
	return joined
}

// JoinChecksums tells all workers what each has hashed of the storages that the tensors have a part of, as
// those of ZeRO do. Without it, every worker would read the whole of such a storage to check its own parts.
func JoinChecksums(ctx context.Context, p *Pool, tensors []*Tensor) error {
	if p.Size() == 1 {
		return nil
	}
	hashers := partlyViewed(tensors, map[Storage]bool{})
	joined := make([]Hashed, len(hashers))
	for i, h := range hashers {
		joined[i] = h.Hashed()
	}
	others, err := Collect(ctx, p, joined)
	if err != nil {
		return err
	}
	for _, other := range others {
		for i := range min(len(joined), len(other)) {
			joined[i] = joined[i].plus(other[i])
		}
	}
	if joined, err = Broadcast(ctx, p, joined); err != nil {
		return err
	}
	if len(joined) != len(hashers) {
		return errOutOfStep
	}
	for i, h := range hashers {
		h.SetHashed(joined[i])
	}
	return nil
}

func partlyViewed(tensors []*Tensor, seen map[Storage]bool) (hashers []Hasher) {
	for _, t := range tensors {
		if t.sources != nil {
			hashers = append(hashers, partlyViewed(t.sources(), seen)...)
		} else if t.view != nil && t.Size() < t.view.storage.Size() && !seen[t.view.storage] {
			seen[t.view.storage] = true
			if h, ok := t.view.storage.(Hasher); ok {
				hashers = append(hashers, h)
			}
		}
	}
	return hashers
}
